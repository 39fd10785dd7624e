"""`opdrift survey` outside the worker: which case comes next, and which cases are one fault."""
