"""Says how good a trained model is, in the terminal and in report.html.

outcome.py      collects the results of a job
checks.py       looks for reasons to doubt a score, such as a column that leaks the label
importance.py   measures how much the model uses each column
describe.py     puts a schema into words
charts.py       lays out the report's charts
page.py         fills a template, and writes it as report.html
report.py       fills the template, report.html
"""
