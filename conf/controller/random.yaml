_target_: esper.controllers.simple.Random
