"""From a source to a loaded model: offering it to devices, preparing its plan, and measuring rivals."""
