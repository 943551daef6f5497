"""The main job: selection, classification, vetoes and the replacement of Redrock's fit."""
