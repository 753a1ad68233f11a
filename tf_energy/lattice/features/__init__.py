"""From the columns that users have to the one numeric matrix that models compute on."""
