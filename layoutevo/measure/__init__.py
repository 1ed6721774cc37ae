"""The hardware's word: checking outputs and timing layouts."""
