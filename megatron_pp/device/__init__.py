"""What differs between devices: choosing one, its memory, and what it supports."""
