"""Correctly rounded constants. `math.log` and `math.exp` would ask the system's libm, whose last bit may differ."""

LOG_2 = 0.6931471805599453
LOG_10 = 2.302585092994046
LOG_2PI = 1.8378770664093456
