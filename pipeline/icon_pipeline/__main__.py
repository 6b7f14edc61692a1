from icon_pipeline.commands import main

if __name__ == "__main__":
    main()
