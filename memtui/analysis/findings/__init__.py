"""What is wrong with a run. `detectors` lists a module for each kind of finding."""
