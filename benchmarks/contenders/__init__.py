"""One module for each library. A function in it, named after a workload, returns the call to time."""
