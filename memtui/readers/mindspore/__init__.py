"""MindSpore and Ascend: graph memory plans, profiler output and the memory tracker."""
