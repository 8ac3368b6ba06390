"""What a run reads besides its settings: data files, model folders and environment variables."""
