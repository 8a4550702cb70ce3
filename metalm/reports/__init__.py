"""What every report shares: intervals, tables, figures and the page."""
