"""The parts of check_servers.py. Each worker runs as a script, in the environment of its server."""
