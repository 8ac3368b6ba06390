"""What a run reads besides its settings: data files and model folders."""
