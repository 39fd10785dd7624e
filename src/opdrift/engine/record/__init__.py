"""Recording a lowering as plain data, through hooks in the process where it runs."""
