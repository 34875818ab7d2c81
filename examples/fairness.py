"""Bound the difference between men's and women's mean scores on census data. Usage: fairness.py adult.data

The file is the UCI Machine Learning Repository's Adult data. The difference in mean scores is a multiple of
the covariance of score and sex, which Zafar, Valera, Gomez Rodriguez and Gummadi (2017) proposed to limit.
"""

import sys

import cvxpy as cp
import pandas as pd
from sklearn.preprocessing import scale

import svmsolve

COLUMNS = [
    *("age", "work", "sampling_weight", "education", "school_years", "marriage", "occupation"),
    *("relationship", "race", "sex", "gain", "loss", "hours", "country", "income"),
]
NUMERIC_COLUMNS = ["age", "school_years", "gain", "loss", "hours"]
CATEGORICAL_COLUMNS = ["work", "marriage", "occupation", "relationship"]
TRAIN_ROW_COUNT = 4000  # keeps each solve to about a second; the other rows are the test set

if len(sys.argv) != 2:
    sys.exit(__doc__)
census = pd.read_csv(sys.argv[1], names=COLUMNS, skipinitialspace=True)
X = pd.get_dummies(census[CATEGORICAL_COLUMNS], dtype=float)  # sex is excluded, but these are proxies for it
X[NUMERIC_COLUMNS] = scale(census[NUMERIC_COLUMNS])
is_train = census.index < TRAIN_ROW_COUNT
is_man = census.sex == "Male"

primal = svmsolve.formulate(X[is_train], census.income[is_train], C=0.1)
mean_difference = X[is_train & is_man].mean() - X[is_train & ~is_man].mean()
mean_score_difference = mean_difference.to_numpy() @ primal.w

fits = {"no limit": primal.solve()}
for limit in 0.5, 0.2, 0.0:
    fits[f"limit {limit}"] = primal.solve(cp.abs(mean_score_difference) <= limit)

for name, fit in fits.items():
    predicted = pd.Series(fit.predict(X[~is_train]), census.index[~is_train])
    accuracy = (predicted == census.income[~is_train]).mean()
    positive_rates = (predicted == ">50K").groupby(census.sex).mean()
    print(
        f"{name:9}  {accuracy:.1%} right; "
        f">50K for {positive_rates['Male']:.1%} of men and {positive_rates['Female']:.1%} of women"
    )
print(f"\n{fits['limit 0.2']}")
