from crewrt.cli import main

main(prog_name="crewrt")
