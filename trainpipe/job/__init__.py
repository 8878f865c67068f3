"""The job behind the command line, which takes a log to a trained model and then serves it.

The folders, in the order that a job passes them:

    planning/       turns flags into settings, and checks them before anything is trained
    inputs/         opens the data, and splits it
    training/       builds the model, starts the ranks and trains
    following/      does the same for files as they arrive, with --follow
    reporting/      says how good the model is, in the terminal and in report.html
    runs/           the run's folder, and what is done with it later: scoring, recommending and exporting
    recommending/   chooses the users and the items for `trainpipe recommend`
"""
