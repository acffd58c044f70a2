"""Training under a `FunctionKL`, whose prior is a Gaussian process on the model's outputs.

For a linearised network, the divergence at context inputs c splits in two. The mean pays
(f - m)' K^-1 (f - m) / 2 there, and the best precision is J_c' K^-1 J_c plus the data's GGN.

- `choices` takes that term out of the user's penalty, and refuses what cannot go with it;
- `evidence` chooses the settings of the process that the user left out;
- `context` picks the inputs, and holds the process at them;
- `mean` adds the term's gradient to each step, and finishes small fits by Gauss-Newton steps;
- `covariance` makes the linearised Gaussian;
- `hook` joins them.
"""
