from voc_fv.cli import main

main(prog_name="vocfv")
