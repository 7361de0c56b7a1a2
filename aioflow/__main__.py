from aioflow.cli.main import main

main(prog_name="aioflow")
