"""A run is the folder that a job leaves. These files write it, and use it in one process.

folder.py        names the files of a run, and reads and writes their versions
predictor.py     loads a run of a click or rating model, and scores rows
recommender.py   loads a run of a next-item model, and recommends items
scores.py        writes scores to a file
export.py        writes the model in the formats that other servers load
"""
