"""Back ends: each turns a plan into code for one kind of device."""
