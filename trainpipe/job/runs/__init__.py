"""A run is the folder that a job leaves. These files write it, and use it in one process.

folder.py        names the files of a run, and reads and writes their versions
transfer.py      copies files to and from a folder behind a URL
served.py        loads a run, and refreshes it while it serves
published.py     reads the weights of a run that follows a folder from its checkpoints
predictor.py     scores rows with a click or rating model
recommender.py   recommends items with a next-item model
scores.py        writes scores to a file
export.py        writes the model in the formats that other servers load
"""
