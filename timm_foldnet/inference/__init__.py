"""Using a trained model: evaluation and its report, calibration, prediction and export."""
