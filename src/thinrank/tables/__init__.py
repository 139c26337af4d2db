"""Imputation of real tables by a stacked ensemble of Gaussian models.

`pipeline` runs all steps, and `model` fits the ensemble to one group of columns. The base learners
(`model_selection`) are a `student_t_mixture` for independent rows, and a vector `autoregression`
with `seasonality` and `splines` for time series. Their predictions of held-out entries (`holdout`)
determine the `stacking` weights and the `calibration` of the standard deviations, which
`extrapolation` extends to entries unlike those. All tuning numbers are in `config`.
"""
