"""The processes of a job: how they find each other, and the mesh that they form."""
