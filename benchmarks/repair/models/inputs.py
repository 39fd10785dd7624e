"""24 inputs for each model: the first 16 calibrate, and the rest are the test. A model wrote the sentences."""

import torch
from sklearn.datasets import load_sample_images

SENTENCES = """\
The ferry was cancelled because of fog, so we spent another night in the small harbour town and ate fish.
Please remind me to water the tomatoes.
Wheat prices rose for a third week after dry weather hit the southern plains and traders cut their forecasts.
Why does my laptop fan get so loud?
The museum opens a new wing for maps and globes in spring.
Add eggs, flour and two lemons to the shopping list
A judge dismissed the case on Monday, saying that the witness had changed her story too many times to be believed.
Bees find their way home by the position of the sun.
Is there a pharmacy near the station that is open on Sundays?
The goalkeeper saved two penalties in the final.
My order arrived late and the box was wet.
Engineers closed the old bridge after they found cracks in three of the steel beams that carry the road.
Lower the blinds in the bedroom.
She has been learning Portuguese for six years and still finds the verbs hard.
The update fixes a crash that happened when the disk was full.
Two hikers were rescued from the glacier at dawn.
Which planet has the most moons?
The bakery on the corner sells out of rye bread before nine in the morning on most days of the week.
Voters will choose a new mayor in October.
He tuned the piano, packed his tools and left without a word.
Book a table for four at eight.
The vaccine protected most of the children in the trial, although the effect faded after about two years.
Our cat refuses to come in when it rains.
Interest on the loan is due every quarter.""".splitlines()


def crops(size):
    """Squares of scikit-learn's two photographs, with pixels from 0 to 1."""
    generator, found = torch.Generator().manual_seed(0), []
    photographs = [torch.from_numpy(image.copy()).movedim(2, 0) / 255 for image in load_sample_images().images]
    for number in range(len(SENTENCES)):
        photograph, side = photographs[number % 2], int(torch.randint(200, 400, (), generator=generator))
        top, left = (int(torch.randint(length - side, (), generator=generator)) for length in photograph.shape[1:])
        square = photograph[None, :, top : top + side, left : left + side]
        found.append(torch.nn.functional.interpolate(square, size, mode="bilinear", antialias=True).contiguous())
    return found
