"""Runs a program a warp at a time, and checks every access and every wait.

A front end gives a `form.Program`. Each of its operations becomes a record that points at a
handler: machine code that does one kind of instruction for 32 lanes, and returns the next record.
"""
