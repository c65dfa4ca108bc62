from gpu_spawner.cli import main

main(prog_name="gpu-spawner")
