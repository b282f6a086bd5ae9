python: 3.11.7
build_dependencies:
- pip==26.3.1
- setuptools==65.5.0
- wheel==0.48.0
dependencies:
- -r requirements.txt
