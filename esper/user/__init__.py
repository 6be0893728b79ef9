"""Growing your own model: `Grower`, `GrowthCallback` and `grow`. Nothing here imports Hydra or Gymnasium."""
