from refluent.recurrent.schedules.loop import run_loop


def run(cell, sequences, options):
    return run_loop(cell, sequences)
