"""`torch.compile` and `torch.export`. docs/compile.md has the design.

    calls      Traced in place of a pass: outlines it, and calls an operator
    dynamo     Runs ordinary Python while a graph is traced, and guards what that read
    outlining  Outlines a pass
    planning   Asks the native planner what a pass returns and keeps
    shapes     Turns the planner's numbers into formulas of symbolic sizes
    operators  The registered operators, and their gradients
    running    What the operators do
    arenas     Training, where the graph can hold all that is saved
    tickets    Training, where it cannot
    layouts    Makes tensors as an outline declares them
    handles    How a graph refers to the modules and objects of this process

Only `operators` and what it needs are imported with the package.
"""
