exports_files(["environment.yml"])
