"""The svmsolve model file."""
