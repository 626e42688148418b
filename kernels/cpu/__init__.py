"""The native CPU back end: C++ in src/, built once for each instruction set."""
