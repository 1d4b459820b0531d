from qwen3cli.cli.main import main

main()
