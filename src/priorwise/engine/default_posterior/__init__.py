"""A network's default posterior: a linearised Gaussian, whose spread held-out rows decide.

A network that has fitted its rows cannot say how wrong it will be on others. So copies of it are
trained without some rows each, and their errors on those set the noise, the factor and the scale of
the covariance. Read in this order:

- `plan` says when this applies, how the mean is trained, and which rows are held out;
- `steering` moves the factor and the noise during training, by the held-out rows;
- `spread` linearises the trained copies, and scales the covariance to cover their errors;
- `relevance` shapes the covariance of copies that interpolate;
- `candidates` compares the factors;
- `hook` joins them: a pilot run on the folds, and then the fit itself.
"""
