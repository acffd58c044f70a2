"""All that knows what earlier releases saved. The rest of the source reads today's formats alone.

Each format has a module here that turns an earlier state into today's, as plain data:
`posterior`, `checkpoint`, `table_model`, `variational` and `objective`. `old_modules` lets
`pickle` find the classes that 0.3.0's pickles name. The fixtures are in `tests/released`.
"""
