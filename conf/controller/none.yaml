_target_: esper.controllers.simple.NoGrowth
