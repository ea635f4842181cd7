"""Quality checks that decide whether a slide and its tiles can be graded."""
