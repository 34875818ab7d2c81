"""Rennie's smooth hinge, and the two solvers that minimize it: `newton` and `smooth`.

Read smoothing.py first. From the outside in, a solve consists of:

1. Outer iterations with an increasing penalty parameter: linear.py on the weights w, l1.py under an L1
   penalty, or kernel_newton.py on one coefficient per row.
2. Within each, descent steps with a line search: `solve_subproblem` in lagrangian.py.
3. For a step in w, a rule that turns the gradient into a direction: newton.py, conjugate_gradient.py or
   lbfgs.py.
"""
