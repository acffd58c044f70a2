"""The calculus's answer in plain words: what a regulariser is, and what to train with instead.

`regularisers` knows the common ones by name, `priors` knows the common distributions by their
log-densities, and `guards` finds the small constants that keep a formula from being a KL. `remedy`
chooses a penalty that trains, and `wording` writes the sentences. Start with `wording.explain`.
"""
