"""Linear SVMs on Dask collections."""
