count: 3
names: null # or module names and patterns, in place of the task's own sites
at_most: false # accept a host with fewer sites than count
