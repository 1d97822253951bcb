"""Tell the user what happened and why: the journal, the diagnosis, the report and the plot."""
