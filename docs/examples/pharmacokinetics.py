"""Fit a pharmacokinetic model with repeated doses, with error bars.

Each tablet reaches the gut after a lag, passes into the blood at a fixed rate, and is eliminated by an enzyme that
saturates. The lag moves the times of the jumps, so the fit needs derivatives by those. The measurements are simulated.
"""

import numpy as np

import nuvec as nv

DOSE_HOURS = np.array([0.0, 12, 24, 48, 60])  # the tablet at 36 hours was missed
DOSES = nv.array([400, 200, 200, 300, 200])  # mg
HOURS = np.array([1, 1.5, 2, 3, 5, 8, 12, 13, 15, 24, 25, 27, 36, 48, 49, 51, 60, 61, 63, 72, 84, 96])  # of the samples

# In hours, 1 / hours, litres, mg / hour and mg / litre.
TRUTH = {"lag": 0.5, "absorption": 1.1, "volume": 40.0, "fastest": 24.0, "half_saturation": 5.0}
GUESS = {"lag": 0.3, "absorption": 0.7, "volume": 30.0, "fastest": 15.0, "half_saturation": 3.0}


def flows(amounts, hour, p):
    gut, blood = amounts
    absorbed, level = p["absorption"] * gut, blood / p["volume"]
    return -absorbed, absorbed - p["fastest"] * level / (p["half_saturation"] + level)


def swallow(amounts, hour, number, p):
    gut, blood = amounts
    return gut + DOSES[number], blood


def levels(p):
    """The concentration in the blood at each sample."""
    _, blood = nv.odeint(flows, (0, 0), np.append(0, HOURS), p, jump_times=DOSE_HOURS + p["lag"], jump=swallow)
    return blood[1:] / p["volume"]


def fit(measured):
    """The best parameters and their standard errors, as two dicts."""
    with nv.default_dtype(nv.float64):
        guess, unravel = nv.tree.ravel(GUESS)

    def residuals(logs):  # searching over logarithms keeps the parameters positive
        return nv.log(levels(unravel(nv.exp(logs))) / measured)

    logs = nv.optimize.least_squares(residuals, nv.log(guess)).x
    variance = nv.sum(residuals(logs) ** 2) / (len(measured) - len(logs))
    jacobian = nv.jacfwd(residuals)(logs)
    # This is the covariance of the logarithms, so its diagonal gives relative errors.
    covariance = variance * nv.linalg.inv(jacobian.T @ jacobian)
    return unravel(nv.exp(logs)), unravel(nv.exp(logs) * nv.sqrt(nv.diag(covariance)))


if __name__ == "__main__":
    measured = levels(TRUTH) * nv.exp(0.05 * nv.random.normal(HOURS.shape, key=nv.random.key(0)))
    values, errors = nv.compile(fit)(measured)
    for name, truth in TRUTH.items():
        print(f"{name:16} {values[name]:7.3f} +- {errors[name]:.3f}   (simulated with {truth})")
