"""Running the calls that wait together as one."""
