"""Training LeNet and running the compiler's quick tests on Windows and AArch64, from x86-64 Debian."""
