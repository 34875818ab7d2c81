"""One package per solution method. Each solver yields candidates, and the driver decides when to stop."""
