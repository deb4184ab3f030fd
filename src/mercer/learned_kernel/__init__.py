"""The default model of a table: a linear term, a learned kernel, a forest and a duplicate effect.

`builder` and `fit` have the steps in order, and `model` the one prediction path.
"""
