"""Pipeline schedules, and each rank's program of actions, sends, receives and FSDP ops."""
