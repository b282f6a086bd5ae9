channels:
- conda-forge
dependencies:
- python=3.11.7
- pip<=26.3.1
- pip:
  - mlflow==3.18.2
  - cerebro-hopper==0.1.0
  - keras==3.16.0
  - tensorflow==2.22.0
name: mlflow-env
