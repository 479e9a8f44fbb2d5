"""Import, simplify, plan, lower and measure, and the searches that repeat those steps."""
